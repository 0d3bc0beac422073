from tools.importing import after_import

after_import("histopick_worker.evaluate", "perf.stand_in:install")
