"""The settings, their presets, and the options with which users override them."""
