//! Pulls from a real registry on the loopback, of images that umoci, skopeo and podman wrote.

mod access;
mod caching;
mod failures;
mod formats;
mod progress;
mod proxy;
mod registry;
mod user;
mod zips;

use jumpjack_error::ErrorKind;
use proxy::Proxy;
use registry::Registry;
use serde_json::Value;
use user::User;

/// A registry with `app:v1`, behind a proxy. The image's layers hold `/base` and `/large`.
struct Scene {
    registry: Registry,
    proxy: Proxy,
    user: User,
    /// The image's, through the proxy.
    name: String,
    manifest: Value,
}

impl Scene {
    fn new() -> Self {
        let registry = Registry::start();
        let manifest = registry.script(
            "head -c 300000 /dev/urandom >large; image v1 base large; push v1
            skopeo inspect --raw oci:layout:v1",
        );
        let proxy = Proxy::before(&registry);
        Self {
            name: proxy.name("v1"),
            manifest: serde_json::from_str(&manifest).unwrap(),
            user: User::new(),
            registry,
            proxy,
        }
    }

    fn layer(&self, index: usize) -> &str {
        self.manifest["layers"][index]["digest"].as_str().unwrap()
    }

    /// A layer's name in the cache.
    fn entry(&self, index: usize) -> String {
        format!("layers/{}", self.layer(index).replace(':', "-"))
    }

    #[track_caller]
    fn assert_pulls(&self, how: &str, name: &str) {
        let large = std::fs::read(self.registry.folder.path().join("large")).unwrap();
        let image = self.user.pull(how, name);
        assert!(image.read("/large") == large && image.read("/base") == b"in base\n");
    }
}

#[test]
fn a_name_that_is_not_cached_is_refused_if_pulling_is_forbidden() {
    user::run_any_errand();
    let scene = Scene::new();
    let error = scene.user.fail("never", &scene.name, "not in the cache");
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert!(scene.proxy.take("").is_empty());
}
