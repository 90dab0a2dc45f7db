# Complex looks through one aperture over the whole image. The ground truth is the intensity.
_target_: speckle_runner.settings.tasks.Holography
L: 4            # number of looks
aperture: 1.0   # outer diameter of the aperture, as a fraction of the spectrum's width
inner: 0.0      # diameter of a central stop, in the same unit
sigma_z: null   # standard deviation of additive noise; default: 0, or with input= the file's value
alpha: 0.0      # correlation between the speckle of consecutive looks
regions: null   # a mask file for CNR and ENL: 0 unused, 1 background, higher labels targets
wavelength: null    # in metres; with pixel_pitch, input= holds camera frames to demodulate and focus
pixel_pitch: null   # of the camera, in metres
distance: null      # from the sensor to the object, in metres; default: searched
phase_shifts: null  # the reference's phases in degrees, such as [0,90,180,270]; default: off-axis
