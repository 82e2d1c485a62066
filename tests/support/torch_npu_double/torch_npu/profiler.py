dynamic_profile = None
