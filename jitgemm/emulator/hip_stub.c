// A libamdhip64.so stub. Like the real library, it only queues a launch. The emulator then executes the launch in
// Python, where kernel errors and Ctrl-C are ordinary exceptions. It includes no header, so it compiles without libc's
// development files. The structs mirror those in hip_stub.py.
void* malloc(unsigned long size);
char* strdup(const char* text);

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200 };

struct Function {
  const void* image;
  const char* name;
};

struct Launch {
  struct Function* function;
  void** kernel_params;
  unsigned grid[3], block[3], shared_bytes;
};

static __thread struct Launch queued;

struct Launch* get_queued_launch(void) { return &queued; }

int hipGetLastError(void) { return SUCCESS; }

int hipRuntimeGetVersion(int* version) {
  *version = 0;
  return SUCCESS;
}

int hipModuleLoadData(const void** module, const char* image) {
  if (!image || image[0] != 0x7f || image[1] != 'E' || image[2] != 'L' || image[3] != 'F') return INVALID_IMAGE;
  *module = image;
  return SUCCESS;
}

int hipModuleGetFunction(struct Function** function, const void* module, const char* name) {
  if (!(*function = malloc(sizeof **function))) return OUT_OF_MEMORY;
  **function = (struct Function){module, strdup(name)};
  return SUCCESS;
}

int hipModuleLaunchKernel(struct Function* function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                          unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* stream,
                          void** kernel_params, void** extra) {
  if (!function || !kernel_params || extra || !x || !y || !z) return INVALID_VALUE;
  if (((unsigned long)x * threads_x | (unsigned long)y * threads_y | (unsigned long)z * threads_z) >> 32)
    return INVALID_VALUE;  // a dispatch packet counts work-items in 32 bits
  queued = (struct Launch){function, kernel_params, {x, y, z}, {threads_x, threads_y, threads_z}, shared_bytes};
  return SUCCESS;
}
