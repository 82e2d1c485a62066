from types import SimpleNamespace


def create_ixformer_group_from_pg(group):
    return SimpleNamespace(of_torch=group)
