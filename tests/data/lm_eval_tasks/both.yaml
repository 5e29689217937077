group: both
task: [pick, pick2]
aggregate_metric_list: [{metric: acc, weight_by_size: true}]
