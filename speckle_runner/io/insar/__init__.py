"""Co-registered complex images in any raster format, and the files of interferometric results."""
