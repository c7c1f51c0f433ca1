from dspark.errors import Error
from dspark.llm import LLM
from dspark.params import SamplingParams
