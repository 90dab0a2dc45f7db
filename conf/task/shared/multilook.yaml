# The keys of every simulated multilook task.
L: 50            # number of looks
block: 32        # side length of a block, in pixels
complex: false   # circular complex speckle
sigma_z: 0.0     # standard deviation of additive noise
alpha: 0.0       # correlation between the speckle of consecutive looks
sigma_w: 1.0     # standard deviation of the speckle
