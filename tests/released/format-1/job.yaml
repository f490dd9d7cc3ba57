target: answer
hidden: [8]
batch_size: 16
log_every: 1
trackers: none
train: data.csv
output_dir: run
