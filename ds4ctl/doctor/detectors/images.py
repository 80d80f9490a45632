"""The finding about conversations with images, which the server neither saves to disk nor loads from it."""

from ds4ctl.doctor.context import Diagnosis
from ds4ctl.doctor.counts import FindingCounts, Period
from ds4ctl.doctor.detector import Detector, fails_repeatedly
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.units import counted


class ImagesBypassCache(Detector):
    id = "images-bypass-cache"

    def take_blame(self, diagnosis: Diagnosis) -> bool:
        return diagnosis.classification.turn.lost_cache_to_images

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return fails_repeatedly(counts, period)

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return (
            f"In {counted(counts.count, 'request')} the images differed from those in memory, "
            "and a request with images never uses the disk cache"
        )

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        advice = "Have the client keep earlier images as they were"
        if counts.forms["side"] + counts.forms["rival"] > counts.count / 2:
            advice = "Keep other requests away while a conversation has images"
        return f"{advice}, or ask about images in a separate short conversation."
