"""Sentinel-1 Level-1 products in the SAFE format, as directories or zip archives.

Nothing is exported here, so that `product` can be imported without loading GDAL.
"""
