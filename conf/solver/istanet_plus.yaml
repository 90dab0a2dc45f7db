# The paper's ISTANet-M²+ baseline, for the settings that it has been trained for.
defaults: [dncnn, _self_]

_target_: speckle_runner.settings.baselines.IstaNetPlus
