//! The real training libraries, unmodified.

use crate::pool::Pool;

cases! { "needs root, FUSE and PyTorch: make test-libraries";

fn l6_what_one_client_saves_another_loads() {
    let pool = Pool::new(&[]);
    let _second = pool.mount(&["b"]);
    let python = "HF_HUB_DISABLE_TELEMETRY=1 $MILLRACE_CACHE/conda/libraries/bin/python $REPOSITORY/e2e/libraries.py";
    println!("{}", pool.sh(&format!("{python} $PWD/a $PWD/b $PWD/rendezvous")));
}

}
