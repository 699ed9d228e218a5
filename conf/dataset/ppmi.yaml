name: ppmi
task: classes # or binary, or the name of one instrument
