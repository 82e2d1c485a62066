"""A stand-in for the BI-V100's library on a CPU. It has only names that the real one has, and notes each one used."""

import os


def note(name):
    if folder := os.environ.get("IXFORMER_NOTES"):
        open(f"{folder}/{os.getpid()} {name} ipc={os.environ.get('ENABLE_CUSTOM_IPC')}", "w").close()
