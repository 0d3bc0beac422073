from tools.importing import after_import

after_import("torch", "tools.pretend_gpu.tensors:install")
