task: prose
dataset_path: json
dataset_kwargs: {data_files: {test: sums.jsonl}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "The sum of {{a}} and {{b}} is {{a + b}}."
metric_list: [{metric: word_perplexity}, {metric: bits_per_byte}]
