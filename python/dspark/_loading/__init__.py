"""From a name or a folder to a target and a drafter on a device."""
