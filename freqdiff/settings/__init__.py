"""Every setting, the presets, and how what users type is laid over them."""
