"""Formats that are read with rasterio or tifffile: GeoTIFF, TIFF stacks, BEAM-DIMAP and others.

Nothing is exported here, so that `tiff_metadata` can be imported without loading GDAL.
"""
