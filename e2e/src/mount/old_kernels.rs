//! What is done for kernels that cannot resend a dead server's requests. It works on newer ones too.

use millrace_mount::connection::Connection;
use rustix::mount::MountFlags;

use crate::pool::Pool;

cases! { "needs root and FUSE: make test-mount";

fn a_request_that_a_dead_server_had_read_fails_instead_of_hanging() {
    let pool = Pool::unstarted();
    pool.sh("mkdir a journal");
    let connection = Connection::mount("test", &pool.path("a"), MountFlags::empty()).unwrap();
    // The least reply to INIT: a header with the request's number, and then version 7.31.
    let reply = [&40u32.to_ne_bytes()[..], &[0; 4], &connection.init[8..16], &7u32.to_ne_bytes(), &31u32.to_ne_bytes(), &[0; 16]].concat();
    rustix::io::write(&connection.device, &reply).unwrap();
    let path = pool.path("a/f");
    let caller = std::thread::spawn(move || std::fs::metadata(path));
    rustix::io::read(&connection.device, &mut vec![0; 1 << 20][..]).unwrap();
    connection.fail_unanswered(&pool.path("journal"));
    assert_eq!(caller.join().unwrap().unwrap_err().raw_os_error(), Some(libc::EIO));
}

}
