# The keys of the tasks whose ground truth is the intensity.
L: null          # number of looks; default: 10 in a simulation, estimated from measured data
domain: null     # domain of the measured values: intensity (the default), amplitude, db or log
peak: 1.0        # the intensity that corresponds to white in a ground-truth image
