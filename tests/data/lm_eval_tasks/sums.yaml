task: sums
dataset_path: json
dataset_kwargs: {data_files: {test: sums.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "Question: What is {{a}} + {{b}}?\nAnswer:"
doc_to_target: "{{a + b}}"
generation_kwargs: {until: ["Question:"], max_gen_toks: 12}
metric_list: [{metric: exact_match}]
filter_list:
  - name: last-number
    filter: [{function: regex, regex_pattern: "(\\d+)", group_select: -1}, {function: take_first}]
  - name: whole
    filter: [{function: take_first}]
