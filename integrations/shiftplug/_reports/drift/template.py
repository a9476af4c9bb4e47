"""The page's Jinja template. Only what the log itself drew, points and pictures, is marked safe."""

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --soft: #586372; --line: #d9dee5; --page: #fff; --card: #f5f7fa;
  --data: #2563a8; --shift: #c2410c; --method: #7c3aed; --good: #15703a; --bad: #b91c1c }
@media (prefers-color-scheme: dark) { :root { --ink: #e6eaf0; --soft: #9aa6b6; --line: #333c49; --page: #14181e;
  --card: #1d232c; --data: #74aef0; --shift: #fb923c; --method: #c4a5ff; --good: #5fd38a; --bad: #f98888 } }
* { box-sizing: border-box }
body { margin: 0 auto; padding: 24px 16px 48px; max-width: 960px; font: 16px/1.5 system-ui, sans-serif;
  color: var(--ink); background: var(--page); overflow-wrap: anywhere }
h1 { font-size: 1.7rem; line-height: 1.25; margin: 4px 0 8px }
h2 { font-size: 1.2rem; margin: 36px 0 8px }
h3 { font-size: 1.05rem; margin: 0 }
p { margin: 6px 0 }
a { color: inherit }
.soft, figcaption, th { color: var(--soft); font-size: .875rem; font-weight: normal }
.chart { position: relative; padding: 28px 0 24px; margin-top: 12px }
.lane div { display: flex; justify-content: space-between; gap: 8px; font-size: .8rem; margin-top: 6px }
.lane span { position: relative; z-index: 1; background: var(--page) }
.lane span + span { color: var(--soft); white-space: nowrap }
.lane svg { display: block; width: 100%; height: 48px; background: var(--card); overflow: visible }
.lane polygon { fill: var(--data); opacity: .18 }
.lane polyline { fill: none; stroke: var(--data); stroke-width: 1.5; vector-effect: non-scaling-stroke }
.shift, .counted { position: absolute; top: 24px; bottom: 24px; border-left: 2px solid var(--shift); margin-left: -1px }
.counted { border-left: 2px dotted var(--method) }
.number { display: inline-block; min-width: 24px; padding: 0 5px; border-radius: 12px; text-align: center;
  font: bold .8rem/24px system-ui, sans-serif; color: var(--page); background: var(--shift); text-decoration: none;
  white-space: nowrap }
.chart .number { position: absolute; top: 0; transform: translateX(-50%) }
.tick { position: absolute; bottom: 0; padding-left: 3px; border-left: 1px solid var(--soft); font-size: .75rem;
  line-height: 24px; color: var(--soft); white-space: nowrap }
.key { display: inline-block; height: 1em; margin-right: 6px; vertical-align: -2px;
  border-left: 2px solid var(--shift) }
.key.method { border-left: 2px dotted var(--method) }
.part { display: flex; flex-wrap: wrap; gap: 12px 24px; margin: 12px 0; padding: 16px; border-radius: 8px;
  background: var(--card) }
.part > div:first-child { flex: 1 1 300px }
.pictures { display: grid; grid-template-columns: 1fr 1fr; gap: 12px; flex: 0 1 372px }
figure { margin: 0 }
figure:only-child { grid-column: 1 / -1; display: grid; grid-template-columns: 1fr 1fr; gap: 12px }
img { display: block; width: 100%; max-height: 240px; object-fit: contain; border-radius: 4px }
img[src^="data:image/png"] { image-rendering: pixelated }
figcaption { line-height: 1.3; margin-top: 4px }
figcaption b { display: inline-block; color: var(--ink) }
.helps { color: var(--good) } .harms { color: var(--bad) }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; font-size: .9rem }
th, td { padding: 6px 0 6px 10px; border-bottom: 1px solid var(--line); text-align: right; overflow-wrap: normal }
td + td { white-space: nowrap }
tr > :first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere }
"""

_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<!-- {"format": "shiftplug.drift-report", "version": 1} -->
<title>Drift report{% if subject.data %}: {{ subject.data }}{% endif %}</title>
"""

_BODY = """
</head>
<body>
<p class="soft">Drift report{% if subject.data %} of {{ subject.data }}{% endif %}</p>
{% if log.shifts == 1 %}
<h1>One shift, at {{ parts[1][1].first | place }}: {{ parts[1][1].change }}</h1>
{% else %}
<h1>{{ log.shifts | count("shift") | capitalize }} in the input</h1>
{% endif %}
<p>{{ log.frames | count("frame") }}, answered by <b>{{ subject.method }}</b> with the model {{ subject.model }}.
{% if subject.unreadable %}Skipped: {{ subject.unreadable | count("unreadable frame") }}.{% endif %}
{% if log.left_out %} This page leaves out the first {{ log.left_out | count("frame") }}, of an earlier run.{% endif %}
</p>

<h2>Timeline</h2>
<p class="soft"><span class="key"></span>A shift: the frame at which the input changed.
{% if log.method_shifts %}
<br><span class="key method"></span>Where {{ subject.method }} itself counted one
({{ log.method_shifts | count("time") }}).
{% elif log.method_shifts == 0 %}
<br>{{ subject.method }} has a count of its own, which stayed at 0.
{% endif %}
</p>
<div class="chart">
{% for lane in lanes %}
<div class="lane"><div><span>{{ lane.name }}</span><span>{{ lane.scale }}</span></div>
<svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="{{ lane.name }}">
<polygon points="0,100 {{ lane.points | safe }} 100,100"/><polyline points="{{ lane.points | safe }}"/></svg></div>
{% endfor %}
{% for bin in log.timeline.bins %}
{% set left = (loop.index0 * log.timeline.width) | percent %}
{% if bin.method_shift %}<div class="counted" style="left: {{ left }}"></div>{% endif %}
{% if bin.unlisted_shift %}<div class="shift" style="left: {{ left }}"></div>{% endif %}
{% endfor %}
{% for number, part in parts[1:] %}
<div class="shift" style="left: {{ part.start | percent }}"></div>
{% if number in labelled %}
<a class="number" href="#shift-{{ number }}" style="left: {{ part.start | percent }}"
 title="{{ part.first | place }}: {{ part.change }}">{{ number }}</a>
{% endif %}
{% endfor %}
{% for frame, label in ticks %}<span class="tick" style="left: {{ frame | percent }}">{{ label }}</span>{% endfor %}
</div>
<p class="soft">Along the bottom: {{ "minutes and seconds" if ":" in ticks[0][1] else "frames from the start" }}.
Frames are measured as the model gets them, after resizing. Brightness runs from black, 0, to white, 1.
Contrast is relative to brightness; noise and sharpness are relative to contrast.</p>

<h2>What changed</h2>
{% for number, part in parts %}
{% if loop.index == 2 and number > 1 %}
<p class="soft">The timeline marks the first {{ (number - 1) | count("shift") }}; only the latest are listed.</p>
{% endif %}
<section class="part" id="shift-{{ number }}"><div>
{% if number %}
<h3><span class="number">{{ number }}</span> At {{ part.first | place }}: {{ part.change }}</h3>
{% else %}
<h3>At the start</h3>
{% endif %}
<p class="soft">{{ part.frames | count("frame") }}, to {{ part.last | place }}.
{% if part.method_shifts %}
{{ subject.method }} counted {{ part.method_shifts | count("shift") }} here,
{{ "the first " if part.method_shifts > 1 }}at {{ part.first_method_shift | place }}.
{% elif number and log.method_shifts %}
{{ subject.method }} counted no shift here.
{% endif %}
</p>
{% if subject.adapts and dense %}
{% set found = part.dense_evidence %}
<p>Adapting changed {{ "{:.0%}".format(found.changed) }} of the {{ answers }}.</p>
<table>
<tr><th><a href="#evidence">Evidence</a></th><th>Model alone</th><th>Adapted</th></tr>
<tr><td>Uncertainty</td><td>{{ "{:z.2f}".format(found.source_uncertainty) }}</td>
<td>{{ "{:z.2f}".format(found.uncertainty) }}</td></tr>
</table>
{% elif subject.adapts %}
{% set verdict = part.evidence.verdict(part.totals.shots) %}
<p><b class="verdict {{ verdict }}">{{ {
  "helps": "Adapting probably helps.", "harms": "Adapting probably does harm.",
  "unclear": "No clear sign that adapting helps or harms.", "unchanged": "Adapting makes no difference here.",
  "too little": "Too few different scenes to tell whether adapting helps."}[verdict] }}</b>
It changed {{ "{:.0%}".format(part.evidence.changed / part.frames) }} of the answers.
</p>
{% if verdict in ("helps", "harms", "unclear") %}
{% set found = part.evidence %}
<table>
<tr><th><a href="#evidence">Evidence</a></th><th>Model alone</th><th>Adapted</th></tr>
{% for name, alone, adapted in [("Confidence", found.source_confidence, found.confidence),
  ("Two views agree", found.source.kappa, found.method.kappa)] %}
<tr><td>{{ name }}</td><td>{{ "{:z.2f}".format(alone) }}</td><td>{{ "{:z.2f}".format(adapted) }}</td></tr>
{% endfor %}
</table>
{% endif %}
{% endif %}
{% if part.example and part.example.summary %}
<p class="soft">In {{ subject.method }}'s words: {{ part.example.summary }}</p>
{% endif %}
</div>
{% if part.example %}
{% set example = part.example %}
{% set alone = example.answers.source_words if dense else example.answers.source_label | class %}
{% set adapted = example.answers.words if dense else example.answers.label | class %}
<div class="pictures">
<figure>{% if log.pictures and example.plain %}
<img src="{{ example.plain | safe }}" alt="A frame as it came">{% endif %}
<figcaption>Input, at {{ example.place | place }}
<br>Model alone: <b>{{ alone }}</b>
{% if subject.adapts and example.prompted is none %}
<br>Adapted: <b>{{ adapted }}</b>
{% if log.has_prompt %}<br>No prompt changed it.{% endif %}
{% endif %}
</figcaption></figure>
{% if example.prompted is not none %}
<figure>{% if log.pictures and example.prompted %}
<img src="{{ example.prompted | safe }}" alt="The same frame after the prompt">{% endif %}
<figcaption>After the prompt<br>Adapted: <b>{{ adapted }}</b></figcaption></figure>
{% endif %}
</div>
{% endif %}
</section>
{% endfor %}

<h2>Milliseconds for a frame</h2>
<table>
<tr><th></th><th>Mean</th><th>Median</th><th><abbr title="99th percentile">p99</abbr></th><th>Worst</th></tr>
{% for key, name in [("method", subject.method), ("source", "Model alone"), ("reading", "Reading")] %}
{% if key in log.times %}
{% set times = log.times[key] %}
<tr><td>{{ name }}</td><td>{{ times.mean | ms }}</td><td>{{ times.percentile(50) | ms }}</td>
<td>{{ times.percentile(99) | ms }}</td><td>{{ times.worst | ms }}</td></tr>
{% endif %}
{% endfor %}
</table>
<p class="soft">A frame's time is its batch's, divided among the frames. Reading is waiting, decoding and resizing.
The work for this page is not counted.</p>

{% if subject.adapts and dense %}
<h2 id="evidence">How far to trust the evidence</h2>
<p>There are no labels here, so no error was measured. <b>Uncertainty</b> is the mean entropy, in nats,
{% if answers == "pixels" %}
of a pixel's class.
{% else %}
of whether a box is an object, weighted by its score. A box counts as changed if the other answer has none of its class
that overlaps it by half.
{% endif %}
<b>This page gives no verdict on {{ subject.task }}</b>: a model can be surer and still be wrong. The share of changed
{{ answers }} says how much is at stake, and not who is right. To know, label some frames and run
<code>shiftplug evaluate</code>.</p>
{% elif subject.adapts %}
<h2 id="evidence">How far to trust the evidence</h2>
<p>There are no labels here, so no error was measured. <b>Confidence</b> is the mean probability of the answers.
Each frame was also answered a second time, mirrored and a little enlarged. <b>Two views agree</b> is Cohen's kappa
between the two sets of answers: 1 if they are always the same, and 0 if no more often than by chance. A verdict needs
both figures to rise, or both to fall, by {{ evidence.MARGIN }}.</p>
<p>{{ evidence.RELIABILITY }}</p>
<p>It is a hint, and no proof. <b>No clear sign does not mean no harm.</b> It was measured on short streams, mostly of
one small model. It cannot see a model that is steadily wrong, and it misleads if a mirror changes the class, as with
text or arrows. The share of changed answers says how much is at stake, and not who is right. Before you rely on a
verdict, label a few hundred frames and run <code>shiftplug evaluate</code>.</p>
{% endif %}
</body>
</html>
"""

TEMPLATE = f"{_HEAD}<style>{_STYLE}</style>{_BODY}"
