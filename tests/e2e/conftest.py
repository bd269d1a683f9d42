import os

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Tests look inside the engine.
os.environ["VLLM_NO_USAGE_STATS"] = "1"
