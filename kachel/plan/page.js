"use strict";
{
  const all = (selector) => [...document.querySelectorAll(selector)];

  function reveal(except) {
    for (const listing of all("pre:not([hidden])")) {
      const first = listing.querySelector(".chosen");
      if (first && listing !== except) listing.scrollTop = first.offsetTop - 48;
    }
  }

  function choose(target) {
    for (const part of all("[data-line]")) {
      part.classList.toggle("chosen", part.dataset.line === target.dataset.line);
    }
    reveal(target.closest("pre"));
  }

  function show(stage) {
    for (const tab of all("button")) tab.setAttribute("aria-pressed", tab.dataset.stage === stage);
    for (const listing of all("pre[data-stage]")) listing.hidden = listing.dataset.stage !== stage;
    reveal(document.querySelector("pre.source"));
  }

  document.addEventListener("click", ({ target }) => {
    if (target.matches("button")) show(target.dataset.stage);
    else if (target.closest("[data-line]")) choose(target.closest("[data-line]"));
  });

  // A library file holds several ops: start at this one.
  const source = document.querySelector("pre.source");
  const first = source?.querySelector("[data-line]");
  if (first) source.scrollTop = first.offsetTop - 48;
}
