# Block coordinate descent on the hierarchical Gamma model. No training.
_target_: speckle_runner.settings.solvers.Bcd
r: 1.0            # exponent of the hyperprior: 1 is convex, below 1 is sparser
beta: 1.51        # shape of the hyperprior; r * beta > 3/2 if r > 0
eta: null         # instead of beta: r * beta - 3/2
vartheta: auto    # scale of the hyperprior: smaller is smoother; auto cross-validates it
hybrid: false     # with r < 1: converge under the convex hyperprior first
R: gradient       # sparsifying transform: gradient, wavelet, or a function as module.name
wavelet: haar     # with R=wavelet: an orthogonal wavelet of PyWavelets
levels: 2         # with R=wavelet: number of decomposition levels
keep_mean: true   # restore the local mean, which is biased low in the raw estimate
u_step: newton    # newton, priorconditioned or gradient
T: 500            # maximum number of outer iterations
tol: 1.0e-3       # relative change in u at which the outer iteration stops
T_inner: 100      # maximum number of Krylov iterations or gradient steps in one u step
tol_inner: null   # relative residual that ends a u step; default: 0.5, for a signal 0.05 or exact
samples: null     # posterior draws of each of four chains; default: 200 with uncertainty=true
