// What is wrong just now. It stands above every view, and in full above the overview.

import { $, command, link, make, renew } from "./dom.js";
import { moment, sentence } from "./words.js";

export function showTroubles({ troubles, routes }, inFull) {
  const item = ({ route, title, detail, advice, command: line, since }) => {
    const place = [routes.length > 1 && route && `Route ${route}`, since && `Since ${moment(since)}`].filter(Boolean);
    return make(
      "li.problem",
      make("strong", sentence(title)),
      place.length > 0 && make("p.quiet", place.join(" · ")),
      detail && make("p.detail", detail),
      advice && make("p", sentence(advice)),
      command(line),
    );
  };
  const brief = ({ route, title }) =>
    make("li", routes.length > 1 && route && `${route}: `, link("#overview", sentence(title)));
  renew($("troubles"), troubles.map(inFull ? item : brief));
  $("trouble").hidden = troubles.length === 0;
}
