"""From the camera frames of a hologram to its complex field in the plane of the object."""
