"""Any CPU."""

import platform

from vllm_graft.devices.device import Device


def describe() -> Device:
    return Device(
        name=f"{platform.machine()} CPU",
        torch_type="cpu",
        collectives="gloo",
        one_pass_keys=1024,  # `torch_decode` in benchmarks/results/attention-cpu.json
        triton_off="it does not compile for a CPU",
        packs_weights=True,
    )
