from types import SimpleNamespace

_NPUTaskGroupHandle = object
_distributed_c10d = SimpleNamespace(ProcessGroupHCCL=SimpleNamespace(Options=SimpleNamespace))
