"""The work of the transfer manager: moving trees to and from a device."""
