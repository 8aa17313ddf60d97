from headrace.device.numpy_staging import copy as copy
from headrace.device.numpy_staging import gather as gather
from headrace.device.numpy_staging import inspect as inspect
