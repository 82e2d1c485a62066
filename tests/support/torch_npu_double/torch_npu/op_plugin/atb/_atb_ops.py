def _register_atb_extensions():
    pass
