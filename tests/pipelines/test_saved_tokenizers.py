"""A bundle takes another model's weights only if both tokenizers behave alike, however their files are spelt."""

from functools import partial

import pytest
import transformers

from modelkiln.models import registry
from modelkiln.runtime import interchange
from modelkiln.runtime.tokenizers import read_tokenizer
from modelkiln.store.keys import File
from support.vocabularies import write_clip, write_t5


def behaviour(folder):
    files = {file.name: File(file, "") for file in folder.iterdir()}
    return interchange._behaviour(read_tokenizer(registry().components["tokenizer"], files))


@pytest.mark.parametrize("write", [write_clip, partial(write_clip, pad_token="!"), write_t5], ids=["sd1", "sd2", "t5"])
def test_saving_a_used_tokenizer_changes_nothing_and_adding_a_token_does(tmp_path, write):
    first = write(tmp_path / "first")
    tokenizer = transformers.AutoTokenizer.from_pretrained(first)
    # A call leaves its padding and truncation in the files that are saved next.
    tokenizer("a cat", padding="max_length", max_length=9, truncation=True)
    tokenizer.save_pretrained(tmp_path / "used")
    tokenizer.add_tokens(["<toy>"])
    tokenizer.save_pretrained(tmp_path / "larger")
    assert behaviour(tmp_path / "used") == behaviour(first) != behaviour(tmp_path / "larger")
