"""NetCDF, HDF5 and Zarr containers.

`netcdf`, `hdf5` and `zarr` expose a file as a `ContainerStore` of `Variable` objects, and are
imported only for their own format. `variables` and `georeferencing` decode the CF metadata of all
three, and of xarray objects.
"""

from speckle_runner.io.containers.source import ContainerSource, open_container
from speckle_runner.io.containers.variables import ContainerStore, Variable

__all__ = ["ContainerSource", "ContainerStore", "Variable", "open_container"]
