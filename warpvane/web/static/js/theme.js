// Runs before the first paint, so that a chosen theme doesn't flash.
try {
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
} catch {
  // With storage blocked, the system's theme stands.
}
