import pytest

from ds4ctl.prompt.tokenizer import Tokenizer
from ds4ctl.prompt.vocabulary import read_vocabulary
from tests.prompt.vocabularies import write_gguf


@pytest.fixture(scope="session")
def vocabulary(tmp_path_factory):
    return read_vocabulary(write_gguf(tmp_path_factory.mktemp("model") / "v4.gguf"))


@pytest.fixture(scope="session")
def tokenizer(vocabulary):
    return Tokenizer(vocabulary)
