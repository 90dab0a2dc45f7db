# The protocol of Chen, Hou, Metzler, Maleki and Jalali, and the PSNR that they publish.
images:
  Barbara: barbara.tif
  Peppers: peppers256.tif
  House: house.tif
  Foreman: foreman.tif
  Boats: boats.tif
  Parrots: Parrots.tif
  Monarch: Monarch.tif

scenarios:
  ormm25: {label: ORMM 25 %, overrides: task=ormm task.rate=0.25}
  ormm50: {label: ORMM 50 %, overrides: task=ormm task.rate=0.5}
  brmm: {label: BRMM, overrides: task=brmm}
  grmm25: {label: GRMM 25 %, overrides: task=grmm task.rate=0.25}
  grmm50: {label: GRMM 50 %, overrides: task=grmm task.rate=0.5}

# Each is a column of Tables 1 and 2. The paper takes the peak amplitude, 1, as known.
solvers:
  dncnn: {label: DnCNN, overrides: solver=dncnn}
  istanet: {label: ISTANet-M², overrides: solver=istanet, skips: [brmm]}
  istanet_plus: {label: ISTANet-M²+, overrides: solver=istanet_plus, skips: [brmm]}
  dipm2: {label: DIP-M², overrides: solver=dipm2 solver.peak=1}
  dipm3: {label: DIP-M³, overrides: solver=dipm3 solver.peak=1, keeps_iterates: true}
  tv: {label: TV, overrides: solver=auto solver.prior=tv}
  auto: {label: Default, overrides: solver=auto}

full:
  image_count: 7
  iterative: solver.T=200
  iterates: [0, 10, 20, 30, 40, 50, 100, 200]
  # Figures 2 and 9. The paper states that the algorithm converges within 50 iterations.
  curve_iterations: {T: 50}
  lams:
    ormm50: [0.0, 0.06, 0.12, 0.2, 0.4, 0.6, 0.8, 1.0]
    brmm: [0.0, 0.06, 0.12, 0.22, 0.4, 0.6, 0.8, 1.0]
  convergence_lams: [0.2, 0.4, 0.6, 0.8, 1.0]
  looks: [1, 10, 50, 100]
quick:
  image_count: 2
  iterative: solver.T=4 solver.T_inner=50
  iterates: [0, 2, 4]
  curve_iterations: {T: 4, T_inner: 50}
  lams: {ormm50: [0.06, 0.2, 1.0], brmm: [0.06, 0.22, 1.0]}
  convergence_lams: [0.2, 1.0]
  looks: [10, 50]

# The paper's Table 1, where it is not the mean of its Table 2.
published_means:
  ormm50: {dncnn: 21.83}

# In the order of `images`: the paper's Tables 2 and 3.
published:
  ormm25:
    dncnn: [17.94, 17.83, 18.56, 17.46, 18.97, 17.29, 19.23]
    istanet: [21.60, 21.45, 22.46, 22.42, 22.15, 21.99, 22.35]
    istanet_plus: [22.56, 21.98, 24.49, 23.85, 23.54, 22.51, 22.90]
    dipm2: [19.72, 17.85, 21.07, 20.42, 19.53, 19.49, 16.95]
    dipm3: [22.49, 21.41, 24.85, 24.49, 23.10, 22.12, 21.21]
  ormm50:
    dncnn: [21.26, 21.67, 22.16, 20.57, 22.82, 19.94, 22.67]
    istanet: [25.49, 24.95, 27.69, 27.03, 26.64, 25.84, 26.70]
    istanet_plus: [23.39, 23.48, 24.17, 24.99, 25.32, 24.16, 24.13]
    dipm2: [22.47, 22.32, 25.00, 24.20, 23.60, 22.08, 22.12]
    dipm3: [24.77, 25.25, 27.52, 27.56, 26.06, 24.89, 25.31]
  brmm:
    dncnn: [19.36, 19.74, 21.54, 20.09, 20.56, 19.47, 18.83]
    dipm2: [23.57, 24.73, 27.56, 27.73, 25.78, 24.23, 23.56]
    dipm3: [27.01, 25.56, 30.29, 30.52, 28.60, 28.18, 27.63]
  grmm25:
    dipm3: [22.40, 21.34, 24.79, 24.30, 22.80, 21.88, 20.86]
  grmm50:
    dipm3: [24.80, 25.24, 27.64, 27.55, 26.03, 24.90, 25.36]
