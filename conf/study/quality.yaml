# Each case sweeps one key, whose values become the table's columns.
cases:
  - {label: ORMM 25 %, overrides: "task=ormm task.rate=0.25 solver.prior=learned,tv"}
  - {label: ORMM 50 %, overrides: "task=ormm solver.prior=learned,tv"}
  - {label: "ORMM 50 %, σ_z = 0.2", overrides: "task=ormm task.sigma_z=0.2 solver.prior=learned,tv"}
  - {label: BRMM, overrides: "task=brmm solver.prior=learned,tv"}
  - {label: "Holography, L = 4", overrides: "task=holography task.sigma_z=0.1 solver.prior=learned,tv"}
  - {label: "SAR, L = 1", overrides: "task=sar solver=learned,bcd_log,bcd,lee"}
  - {label: "SAR, L = 4", overrides: "task=sar task.L=4 solver=learned,bcd_log,bcd,lee"}
  - {label: "SAR, L = 1, correlated", overrides: "task=sar task.bandwidth=0.7 solver=learned,bcd_log,bcd,lee"}
  - {label: "Inpainting, 70 % kept, L = 10", overrides: "task=inpainting solver=learned,bcd"}
  - {label: "Deblurring, σ = 2, L = 10", overrides: "task=deblur solver=learned,bcd"}

intervals:
  - {label: ORMM 25 %, overrides: task=ormm task.rate=0.25}
  - {label: ORMM 50 %, overrides: task=ormm}
  - {label: BRMM, overrides: task=brmm}
  - {label: "Holography, L = 4", overrides: task=holography task.sigma_z=0.1}
  - {label: "SAR, L = 1", overrides: task=sar}
  - {label: "Series, 6 dates of L = 1", overrides: task=series task.dates=6}
  - {label: Inpainting, overrides: task=inpainting}
  - {label: Deblurring, overrides: task=deblur}

# Mean PSNR by rate and looks: Table I of Chen, Jana, Metzler, Maleki and Jalali, arXiv 2505.23594.
bagged_dip:
  0.125: {1: 11.91, 2: 13.79, 4: 15.25, 8: 15.94, 16: 16.95, 32: 19.60, 64: 21.11, 128: 21.76}
  0.25: {1: 13.01, 2: 15.47, 4: 17.21, 8: 18.28, 16: 20.70, 32: 23.50, 64: 25.45, 128: 26.52}
  0.5: {1: 15.65, 2: 18.70, 4: 21.10, 8: 22.57, 16: 25.56, 32: 27.73, 64: 29.11, 128: 29.82}
