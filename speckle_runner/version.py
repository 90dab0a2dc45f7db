"""The release number. The metadata of an editable install can be stale, so it is defined here."""

VERSION = "0.3.0"
