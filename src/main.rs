//! The `emberline` binary.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    // With no desktop session, Mesa's layer that sorts GPUs by display prints false errors as it looks for Wayland.
    if cfg!(target_os = "linux") && ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT"].map(env::var_os) == [None, None] {
        // SAFETY: no other thread has been started, so none can be reading the environment.
        #[expect(unsafe_code)]
        unsafe {
            env::set_var("NODEVICE_SELECT", "1");
        }
    }
    emberline::run_command_line()
}
