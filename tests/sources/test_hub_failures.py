"""Each wait for the hub is shown, and each failure is told with its own cause and cure, and with no secret."""

import json
import re

import pytest

from support.hub_server import TOKEN, UNET_WEIGHTS, Hub, Trouble

READ = "checkpoint:unet"
SIGNATURE = "SignedSoSecret"
AT_ONCE = {"Retry-After": 0}
NOT_GRANTED = "Please enable access to public gated repositories in your fine-grained token settings"


def assert_no_secret(text, tmp_path):
    logs = [log.read_text() for log in tmp_path.rglob("hub.log")]
    assert logs
    assert not re.search(f"{TOKEN}|{SIGNATURE}", "".join([text, *logs]))


def waits(result):
    return re.findall(r"trying again in (\d+) s", result.out + result.err)


def stored_at(hub, **headers):
    """Has the hub say that the UNet's weights lie elsewhere."""
    headers |= {"X_Repo_Commit": hub.first_commit, "X_Linked_Etag": '"abc"', "X_Linked_Size": 10}
    return Trouble(f"HEAD {UNET_WEIGHTS}", 302, headers)


@pytest.mark.parametrize("request_words", ["/revision/", "/tree/", f"GET {UNET_WEIGHTS}"])
def test_the_wait_that_the_hub_states_is_kept_and_shown(kiln, hub, request_words):
    hub.troubles = [Trouble(request_words, 429, {"RateLimit": '"api";r=0;t=1'}, times=1)]
    result = kiln.run(READ)
    # The library adds a second.
    assert (result.ran, waits(result)) == ([READ], ["2"])
    assert "HTTP 429" in result.out + result.err


@pytest.mark.parametrize(
    "trouble",
    [
        Trouble("/tree/", None, times=1),
        Trouble(f"GET {UNET_WEIGHTS}", 503, times=1),
        Trouble(f"GET {UNET_WEIGHTS}", 200, {"Content_Length": 10}, times=1),
    ],
    ids=["stalled", "failing", "cut off"],
)
def test_a_passing_failure_is_outlasted(kiln, hub, trouble):
    hub.troubles, kiln.env["HF_HUB_ETAG_TIMEOUT"] = [trouble], 2
    result = kiln.run(READ)
    assert (result.ran, waits(result)) == ([READ], ["1"])


@pytest.mark.parametrize(
    ("request_words", "status", "requests", "words"),
    [
        ("/revision/", 429, 6, "limits your requests (HTTP 429"),
        pytest.param(f"HEAD {UNET_WEIGHTS}", 502, 7, "is failing (HTTP 502", marks=pytest.mark.slow),
        pytest.param(f"GET {UNET_WEIGHTS}", 429, 6, "limits your requests (HTTP 429", marks=pytest.mark.slow),
    ],
)
def test_a_hub_that_stays_busy_gets_only_the_librarys_retries(kiln, hub, request_words, status, requests, words):
    hub.troubles = [trouble := Trouble(request_words, status, AT_ONCE)]
    result = kiln.attempt(READ)
    assert words in result.err
    assert "network" not in result.err
    assert (100 - trouble.times, len(waits(result))) == (requests, 5)


@pytest.mark.parametrize(
    ("request_words", "status", "headers", "words"),
    [
        (UNET_WEIGHTS, 403, {"X-Error-Message": NOT_GRANTED}, [NOT_GRANTED, "token's permissions"]),
        (UNET_WEIGHTS, 403, {"X-Error-Message": f"No {TOKEN} at https://x/y?s={SIGNATURE}"}, ["HTTP 403"]),
        (UNET_WEIGHTS, 403, {"X-Error-Message": "Access to this resource is disabled."}, ["has been disabled"]),
        (UNET_WEIGHTS, 402, {"X-Error-Code": "EgressLimitReached", "X-Error-Message": "9 TB"}, ["9 TB", "allowance"]),
        (UNET_WEIGHTS, 404, {"X-Error-Code": "EntryNotFound"}, [UNET_WEIGHTS, "HF_ENDPOINT"]),
        (UNET_WEIGHTS, 200, {"ETag": '"abc"'}, ["X-Repo-Commit", "HF_ENDPOINT"]),
        (UNET_WEIGHTS, 200, {"ETag": '"abc"', "X-Repo-Commit": "f" * 40}, ["another commit", "HF_ENDPOINT"]),
        ("/revision/", 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, ["rejects your token"]),
        ("/tree/", 404, {}, ["HTTP 404", "list of files", "HF_ENDPOINT"]),
    ],
)
def test_a_refusal_keeps_its_cause(kiln, hub, tmp_path, request_words, status, headers, words):
    hub.troubles = [Trouble(request_words, status, headers)]
    message = kiln.refusal(READ)
    assert [word for word in words if word not in message] == [], message
    assert not re.search("spelling|network", message)
    assert_no_secret(message, tmp_path)


def test_a_missing_shard_is_named_before_the_others_are_downloaded(kiln, hub):
    kiln.unet.rename(kiln.unet.with_name("1.safetensors"))
    index = {"weight_map": {"conv_in.bias": "1.safetensors", "conv_in.weight": "2.safetensors"}}
    kiln.unet.with_name(f"{kiln.unet.name}.index.json").write_text(json.dumps(index))
    hub.publish("acme/tiny", kiln.folder / "model")
    message = kiln.refusal(READ)
    assert "has no unet/2.safetensors" in message
    assert "spelling" not in message
    assert all(file.endswith(".json") for file in hub.downloads)


def test_a_signed_url_that_is_refused_is_not_blamed_on_the_token(kiln, hub, tmp_path):
    with Hub() as storage:
        storage.troubles = [Trouble("GET", 429, AT_ONCE, times=1), Trouble("GET", 403, body=SIGNATURE.encode())]
        hub.troubles = [stored_at(hub, Location=f"{storage.url}/blob?Signature={SIGNATURE}")]
        result = kiln.attempt(READ)
        storage.shutdown()
    assert "file server 127.0.0.1" in result.err
    assert "token" not in result.err
    assert_no_secret(result.out + result.err, tmp_path)


def test_a_failure_of_xet_names_the_way_around_it(kiln, hub, tmp_path):
    pytest.importorskip("hf_xet")
    access = {"X-Xet-Cas-Url": f"{hub.url}/cas", "X-Xet-Access-Token": SIGNATURE, "X-Xet-Token-Expiration": 2**33}
    in_xet = stored_at(hub, X_Xet_Hash="a" * 64, X_Xet_Refresh_Route=f"{hub.url}/xet-read-token")
    hub.troubles = [in_xet, Trouble("/xet-read-token", 200, access), Trouble("/cas/", 403)]
    kiln.env["HF_HUB_DISABLE_XET"] = 0
    message = kiln.refusal(READ)
    assert "HF_HUB_DISABLE_XET=1" in message
    assert "403" in message
    assert_no_secret(message, tmp_path)
