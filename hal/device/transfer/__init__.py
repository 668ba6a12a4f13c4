"""The transfer manager: whole trees, to and from a device."""
