# The paper's ISTANet-M² baseline, for the task settings that it has weights for.
defaults: [dncnn, _self_]

_target_: speckle_runner.settings.baselines.IstaNet
