task: pick
dataset_path: json
dataset_kwargs: {data_files: {test: sums.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{a}} + {{b}} ="
doc_to_choice: "{{[(a + b + 1)|string, (a + b)|string]}}"
doc_to_target: 1
metric_list: [{metric: acc}, {metric: acc_norm}]
