"""No message repeats a secret from a URL or a setting."""

import traceback

import pytest

from modelkiln import KilnError
from modelkiln.builder.caches.shared import SharedCache
from modelkiln.config.load import command_line_keys, load_project
from modelkiln.config.settings import CacheSettings
from modelkiln.util.wording import one_line, quoted, without_secrets

SECRET = "hunter2"
URLS = {
    f"http://host/x?token={SECRET}": "http://host/x",
    f"http://host:81/c?user=me@corp&sig={SECRET}": "http://host:81/c",
    f"http://host/c#me@{SECRET}": "http://host/c",
    f"http://host/x?a=1,{SECRET}:0.5@unet": "http://host/x",
    f"https://{SECRET}@host/x": "https://host/x",
    f"sftp://me:a,{SECRET}/@@host/x": "sftp://host/x",
    f"sftp://me:{SECRET}?@host/x": "sftp://…",
    f"http://me:{SECRET}@host/c?user=me@corp&sig={SECRET}": "http://…",
    f"simplecache::s3://key:{SECRET}@bucket/x": "simplecache::s3://bucket/x",
    f"http://me:{SECRET}{'x' * 500}@host/x?{'y' * 500}{SECRET}": "http://host/x",
}
PLACES = ["source", "base", "loras", "embeddings", "vae", "controlnet", "image", "calibration", "out", "artifacts"]


@pytest.mark.parametrize(("url", "shown"), URLS.items(), ids=range(len(URLS)))
def test_a_url_is_shown_as_its_host_and_path(url, shown):
    assert without_secrets(url) == SharedCache(CacheSettings(url, False, 1)).label == shown
    assert (quoted(url), quoted([url]), one_line(f"No {url}, sorry.")) == (
        repr(shown),
        repr([shown]),
        f"No {shown}, sorry",
    )


def test_other_text_is_left_alone():
    for text in ("/mnt/me@work/kiln?", "C:/me@work/#1", "compile:anime/unet_fp16?", "ink.sft:0.5@unet"):
        assert without_secrets(text) == str(KilnError(text)) == text


def test_no_setting_repeats_a_secret(tmp_path):
    for key in command_line_keys():
        for url in list(URLS)[:6] if key in PLACES else list(URLS)[1:2]:
            try:
                load_project(tmp_path, {key: url})
            except KilnError as error:
                assert SECRET not in str(error), key
                assert key not in PLACES or "URL" in str(error), key
            else:
                assert key not in PLACES


@pytest.mark.parametrize(
    "text",
    [
        'loras = [{{ source = "{}", scale = 0.5 }}]',
        'embeddings = ["a.pt", "{}"]',
        'cache = ["{}"]',
        '"{}" = 1',
        '[models."{0}"]\n[models."{0}"]',
        "cache = {}",
    ],
)
def test_a_fault_in_the_settings_file_shows_no_secret(tmp_path, text):
    (tmp_path / "modelkiln.toml").write_text(text.format(next(iter(URLS))))
    with pytest.raises(KilnError) as caught:
        load_project(tmp_path, {})
    assert SECRET not in "".join(traceback.format_exception(caught.value))
