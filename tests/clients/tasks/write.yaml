task: write
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: text
doc_to_target: " {{choices[answer]}}"
generation_kwargs:
  until: ["Q:", "?", "!", ";", "\n", ".", " eight"]  # OpenAI's own API takes only four.
  do_sample: false
  max_gen_toks: 24
metric_list: [{metric: exact_match}]
