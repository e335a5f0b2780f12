//! A real S3 server for one test, and the ways to reach it.

use millrace_e2e::{
    pool::{Pool, Process, free_address},
    shell::eventually,
};

pub const KEYS: &str = "AWS_ACCESS_KEY_ID=millrace AWS_SECRET_ACCESS_KEY=millrace-test";

pub fn s3_server(pool: &Pool) -> (Process, String) {
    let address = free_address();
    let server = Process(
        pool.command(&format!("exec $REPOSITORY/e2e/testbed/s3.sh serve {address} $PWD/s3 >/dev/null"))
            .spawn()
            .unwrap(),
    );
    eventually("the S3 server listens", || std::net::TcpStream::connect(&address).is_ok());
    (server, address)
}

pub fn rclone(address: &str) -> String {
    format!("$REPOSITORY/e2e/testbed/s3.sh rclone {address}")
}
