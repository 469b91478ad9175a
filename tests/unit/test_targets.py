"""A GPU's name stands for its architecture."""

import pytest

from modelkiln.backends.placement import place
from modelkiln.util import gpu_names, values

# The long names are those that nvidia-smi and rocminfo print.
NAMES = {
    "sm70": ["Tesla V100-SXM2-16GB"],
    "sm75": ["Tesla T4", "Quadro RTX 6000", "NVIDIA GeForce RTX 2080 Super with Max-Q Design", "T400 4GB"],
    "sm80": ["A100", "NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe", "a10080gb"],
    "sm86": ["A10", "NVIDIA A10G", "A40", "A400", "A4000", "NVIDIA RTX A2000 12GB", "rtx-3090-ti", "a1024gb"],
    "sm89": ["L4", "l40s", "4090", "NVIDIA GeForce RTX 4070 Ti SUPER", "NVIDIA RTX 6000 Ada Generation", "RTX4090D"],
    "sm90": ["H100", "NVIDIA H100 80GB HBM3", "NVIDIA H200 NVL", "NVIDIA GH200 480GB", "h100_pcie"],
    "sm100": ["NVIDIA B200"],
    "sm120": ["RTX 5090", "rtx5090", "GeForce RTX™ 5070 Ti", "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"],
    "sm121": ["NVIDIA GB10", "DGX Spark"],
    "gfx90a": ["MI250X", "AMD Instinct MI210"],
    "gfx942": ["MI300X", "mi-300x", "AMD Instinct MI300X VF", "Instinct MI325X"],
    "gfx950": ["MI355X"],
    "gfx1030": ["AMD Radeon RX 6800 XT"],
    "gfx1100": ["AMD Radeon RX 7900 XTX", "7900xtx", "Radeon PRO W7900 Dual Slot"],
    "gfx1151": ["AMD Radeon(TM) 8060S Graphics"],
    "gfx1201": ["RX 9070 XT", "AMD Radeon AI PRO R9700"],
}


@pytest.mark.parametrize("architecture", NAMES)
def test_a_name_stands_for_its_architecture(architecture):
    assert {name: values.targets(name) for name in NAMES[architecture]} == dict.fromkeys(
        NAMES[architecture], (architecture,)
    )


def test_every_name_in_the_table_has_one_meaning():
    for architecture, names in gpu_names.by_architecture().items():
        assert values.targets(names) == values.targets(architecture) == (architecture,)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("L40S, MI300X,ref", ("sm89", "gfx942", "ref")),
        (["L4", "sm89", "RTX 4090"], ("sm89",)),
        ("RTX 5090 + L40S+sm86", ("sm86+sm89+sm120",)),
        ("L4+L40S", ("sm89",)),
        (" Portable ", ("portable",)),
    ],
)
def test_names_go_in_lists_and_combinations(given, meant):
    assert values.targets(given) == meant


# The last two look like GPUs of the table, and have other architectures.
@pytest.mark.parametrize("name", ["H10", "AMD H100", "RX 5090", "L40S+H10", "RX 7700S", "RTX 3050 A Laptop GPU"])
@pytest.mark.parametrize("backend", ["auto", "onnxruntime"])
def test_an_unknown_name_is_refused(machine, name, backend):
    machine()
    (target,) = values.targets(name)
    assert f"'{name.lower().split('+')[-1]}' is not a known target or GPU" in str(place(backend, target).refusal)


def test_only_nvidias_gpus_combine(machine):
    machine()
    (target,) = values.targets("MI355X+MI300X")
    assert "No backend builds one engine for gfx942+gfx950" in str(place("auto", target).refusal)
