/* Loaded first, under the driver's name. Autograd asks these two whether to wait for streams. */

int no_accelerator(void) __asm__("_ZN2at11accelerator14getAcceleratorEb");
int no_accelerator(void) { return 0; }

int is_no_accelerator(void) __asm__("_ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE");
int is_no_accelerator(void) { return 0; }
