"""Well-known architectures that the catalogue does not have, because they cannot honestly be put in the equation."""

LEFT_OUT: dict[str, str] = {}
