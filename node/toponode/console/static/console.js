// Adds automatic refresh, keyboard shortcuts, confirmation prompts and image enlargement.
// Every page also works without this script.

const REFRESH_INTERVAL_MS = 3000;
const REQUEST_TIMEOUT_MS = 15000;
// NaN if no user is logged in.
const IDLE_TIMEOUT_MS = 60000 * Number(document.body.dataset.idleTimeoutMinutes);
const REFRESH_REGION_SELECTOR = "[data-auto-refresh]";
const JOB_CHECKBOX_SELECTOR = "[name=ids]";

// The region as the server last rendered it, without the user's changes such as open details.
let renderedRegionHtml = document.querySelector(REFRESH_REGION_SELECTOR)?.outerHTML;
let lastResponseTime = performance.now();

// Automatic refresh

/** Update the page's refresh region, or only check the session if there is nothing to update. */
async function refreshPage() {
  const region = document.hidden ? null : document.querySelector(REFRESH_REGION_SELECTOR);
  // X-Live tells the server that this request must not restart the session's idle timeout.
  const options = { headers: { "X-Live": "1" }, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
  const response = await fetch(region ? location.href : "/session", options).catch(() => null);
  const pageHtml = response?.ok ? await response.text().catch(() => null) : null;
  const hasSucceeded = pageHtml !== null;
  if (hasSucceeded) lastResponseTime = performance.now();

  // The server redirects to the login page when the session has ended. If the server does not
  // respond for the whole idle timeout, the session has ended too.
  if (response?.redirected || performance.now() - lastResponseTime > IDLE_TIMEOUT_MS) {
    clearPageAndShowLogin();
    return;
  }
  document.getElementById("stale-notice").hidden = hasSucceeded;
  if (region && pageHtml) updateRegion(region, pageHtml);
  setTimeout(refreshPage, REFRESH_INTERVAL_MS);
}

/** Remove patient data from the screen first, because the login page may fail to load. */
function clearPageAndShowLogin() {
  const nextUrl = location.pathname + location.search;
  document.body.replaceChildren();
  location.replace(`/login?${new URLSearchParams({ then: nextUrl, lost: "session" })}`);
}

/** Replace `region` if it differs in `pageHtml`, unless the user has selected text in it. */
function updateRegion(region, pageHtml) {
  const newPage = new DOMParser().parseFromString(pageHtml, "text/html");
  const newRegion = newPage.querySelector(REFRESH_REGION_SELECTOR);
  const hasChanged = newRegion !== null && newRegion.outerHTML !== renderedRegionHtml;
  const selection = getSelection();
  const isPaused = hasChanged && !selection.isCollapsed && selection.containsNode(region, true);
  document.getElementById("paused-notice").hidden = !isPaused;
  if (hasChanged && !isPaused) {
    renderedRegionHtml = newRegion.outerHTML;
    replaceRegion(region, newRegion);
  }
}

/**
 * Replace `region`, and restore the selected jobs, the open details and the focus.
 * Elements are matched by ID, so a selection stays with its job when the rows move.
 */
function replaceRegion(region, newRegion) {
  const focusedElement = region.contains(document.activeElement) ? document.activeElement : null;
  const selectedCheckboxes = getSelectedCheckboxes();
  const openDetails = [...region.querySelectorAll("details[open]")];
  region.replaceWith(newRegion);

  for (const { id } of selectedCheckboxes) {
    const checkbox = document.getElementById(id);
    if (checkbox) checkbox.checked = true;
  }
  for (const { id } of openDetails) {
    const details = document.getElementById(id);
    if (details) details.open = true;
  }
  if (focusedElement) {
    // Most links have no ID, and are matched by URL.
    const newLinks = [...newRegion.querySelectorAll("a")];
    const newFocusedElement =
      document.getElementById(focusedElement.id) ??
      newLinks.find((link) => link.href === focusedElement.href);
    newFocusedElement?.focus({ preventScroll: true });
  }
  updateSelectionLabel();
}

// Job selection

function getSelectedCheckboxes() {
  return [...document.querySelectorAll(`${JOB_CHECKBOX_SELECTOR}:checked`)];
}

function updateSelectionLabel() {
  const label = document.getElementById("selection-label");
  const selectedCount = getSelectedCheckboxes().length;
  if (label) label.textContent = selectedCount ? `${selectedCount} selected:` : "Selected jobs:";
}

// Keyboard and mouse

function handleKeyDown(event) {
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const isEditingField = event.target.matches("input:not([type=checkbox]), select");
  if (hasModifier || isEditingField || document.getElementById("image-dialog").open) return;

  const currentRow = event.target.closest("tr");
  if (event.key === "/") {
    event.preventDefault();
    const searchField = document.querySelector("input[type=search]");
    searchField?.focus();
    searchField?.select();
  } else if (event.key === "j") {
    moveRowFocus(currentRow, 1);
  } else if (event.key === "k") {
    moveRowFocus(currentRow, -1);
  } else if (event.key === "x") {
    currentRow?.querySelector(JOB_CHECKBOX_SELECTOR)?.click();
  } else if (event.key === "Enter" && event.target.type === "checkbox") {
    // By default, the browser would submit the form with its first button, which is Release.
    event.preventDefault();
    currentRow?.querySelector("[data-row-link]")?.click();
  } else {
    activateShortcut(event);
  }
}

/** Focus the job that is `offset` rows below `currentRow`, or the first job if there is no row. */
function moveRowFocus(currentRow, offset) {
  const rowLinks = [...document.querySelectorAll("[data-row-link]")];
  const currentIndex = rowLinks.indexOf(currentRow?.querySelector("[data-row-link]"));
  rowLinks[Math.max(0, currentIndex + offset)]?.focus();
}

/** Click the element whose data-shortcut attribute equals the pressed key. */
function activateShortcut(event) {
  // Uppercase shortcuts change jobs, so they need Shift: Caps Lock must not trigger them.
  const isFromCapsLock = /^[A-Z]$/.test(event.key) && !event.shiftKey;
  if (event.repeat || isFromCapsLock) return;
  const elements = [...document.querySelectorAll("[data-shortcut]")];
  elements.find((element) => element.dataset.shortcut === event.key)?.click();
}

function handleClick(event) {
  const confirmationPrompt = event.target.dataset.confirm;
  if (event.target.id === "select-all") {
    for (const checkbox of document.querySelectorAll(JOB_CHECKBOX_SELECTOR)) {
      checkbox.checked = event.target.checked;
    }
  } else if (confirmationPrompt && !confirm(confirmationPrompt)) {
    event.preventDefault();
  } else if (event.target.matches("[data-enlarge] img")) {
    event.preventDefault();
    const dialog = document.getElementById("image-dialog");
    dialog.querySelector("button").replaceChildren(event.target.cloneNode());
    dialog.showModal();
  }
  updateSelectionLabel();
}

document.addEventListener("keydown", handleKeyDown);
document.addEventListener("click", handleClick);

// A page from the browser's back/forward cache may belong to a session that has ended.
addEventListener("pageshow", (event) => {
  if (event.persisted) location.reload();
});

if (IDLE_TIMEOUT_MS) setTimeout(refreshPage, REFRESH_INTERVAL_MS);
