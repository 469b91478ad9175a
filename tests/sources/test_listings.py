"""Every published listing of tensors builds with each one accounted for, or is refused by name."""

import re

import pytest
from accelerate import init_empty_weights

from modelkiln.errors import KilnError, NotFetched
from modelkiln.models import find_network
from modelkiln.store import digests
from modelkiln.store.layout import lay_out
from modelkiln.weights.expression import Stored, inputs
from modelkiln.weights.recipe import MergeLoras
from modelkiln.weights.selection import select
from support import miniatures
from support.workspace import opened, write_sparse

pytestmark = [pytest.mark.slow, pytest.mark.published]
LISTINGS = sorted(file.stem for file in (miniatures.PUBLISHED / "listings").glob("*.tsv"))
REFUSED = {
    "flux_control_lora": "It is a Control LoRA",
    # This listing's shapes are made up: its first product has 1,024 rows, for a layer of 3,072.
    "flux_lokr_bfl": r"has shapes \[32, 96\] and \[32, 32\], which do not fit",
}


def shapes_in(listing):
    rows = (
        line.split("\t") for line in (miniatures.PUBLISHED / "listings" / f"{listing}.tsv").read_text().splitlines()
    )
    # -1 stands for any rank.
    return {name: [int(dim) for dim in re.findall(r"\d+", dims.replace("-1", "4"))] for name, dims, *_ in rows}


def contents_of(model, spec):
    try:
        return model.contents(spec)
    except NotFetched as missing:
        missing.fetch()
        return model.contents(spec)


def stored_in(tensor):
    return {tensor.name} if isinstance(tensor, Stored) else set().union(*map(stored_in, inputs(tensor)))


def check_checkpoint(folder, listing):
    model = opened(folder, source=write_sparse(folder / "model.safetensors", shapes_in(listing)))
    for spec in map(model.spec, model.components):
        with init_empty_weights():
            state = find_network(spec.module.network).architecture.instantiate(spec.module.config).state_dict()
        slots = lay_out((name, "F16", each.shape) for name, each in state.items() if "embed_tokens" not in name)
        assert len(select(contents_of(model, spec), slots, (), (), listing, "")) == len(slots) > 80


def check_adapter(folder, listing):
    source = write_sparse(
        folder / "model.safetensors", shapes_in("flux_dev_all_in_one" if "flux" in listing else "sd1_with_ema")
    )
    model, used = (
        opened(folder, source=source, loras=write_sparse(folder / "lora.safetensors", shapes_in(listing))),
        set(),
    )
    for spec in (model.spec(name) for name in model.components if model.loras(name)):
        changed = MergeLoras(model.loras(spec.part), spec.part).changed(contents_of(model, spec))
        used = used.union(*map(stored_in, changed.values()))
    assert used >= set(shapes_in(listing))


def test_the_listings_are_there():
    """With none, pytest would only skip the test below."""
    assert len(LISTINGS) >= 28
    assert REFUSED.keys() <= set(LISTINGS)


@pytest.mark.parametrize("listing", LISTINGS)
def test_a_published_file(build, tmp_path, monkeypatch, listing):
    monkeypatch.setattr(digests, "of_span", lambda file, offset, length: str(offset))  # The files are all holes.
    monkeypatch.setattr("modelkiln.weights.arrange.is_finite", lambda tensor: True)
    check = check_adapter if re.search("lora|dora|lokr", listing) else check_checkpoint
    if listing in REFUSED:
        with pytest.raises(KilnError, match=REFUSED[listing]):
            check(tmp_path, listing)
    else:
        check(tmp_path, listing)
