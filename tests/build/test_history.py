from concurrent.futures import ThreadPoolExecutor

from ds4ctl.build.history import BuildHistory, edit_history


def test_overlapping_edits_are_all_kept(tmp_path):
    path = tmp_path / "builds.json"

    def edit(number):
        with edit_history(path) as history:
            history.verdicts[f"build-{number}"] = "verified"

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(edit, range(40)))
    assert len(BuildHistory.read(path).verdicts) == 40
